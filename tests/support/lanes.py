"""A lane in this process, in front of a scripted server."""

import contextlib
import functools

import gevent

from tests.support.coordinator import wait_until
from tests.support.scripted_server import ScriptedServer
from tests.support.vocabularies import smol_folder
from worker.engine.model.model import Model
from worker.engine.model.options import ModelOptions
from worker.engine.servers.pool import DeploymentPool
from worker.engine.servers.server import Server, ServerOptions
from worker.engine.servers.stream import Timeouts


@functools.cache
def smol_model(**options):
    return Model(ModelOptions(**options), str(smol_folder()))


@contextlib.contextmanager
def scripted(dialect):
    server = ScriptedServer(dialect)
    try:
        yield server
    finally:
        server.stop()


def identified(scripted_server, **options):
    options = ServerOptions("auto", "/generate_stream", Timeouts(10, 10), **options)
    server = Server(scripted_server.url, options)
    server.identify()
    return server


def wait_until_idle(scripted_server):
    """The lane's background greenlets run meanwhile, as they do in the daemon."""
    wait_until(lambda: gevent.sleep(0.001) or not scripted_server.running)


def pool_of(server):
    pool = DeploymentPool([server], slots=1)
    return pool.only(pool.deployments[0])
