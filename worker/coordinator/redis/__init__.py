"""Several coordinators as one service, over Redis or Valkey.

A ticket stays at its client's coordinator, its *home*, which alone decides what the client sees.
Another coordinator, the *host*, may run it on one of its workers. The home calls that an *errand*
and the host a *guest*. Redis holds nothing that the coordinators cannot write again.
"""
