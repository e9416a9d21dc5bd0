"""Several coordinators as one service, over Redis or Valkey.

A job stays at its client's coordinator, its *home*, which alone decides what the client sees. The
home may forward it to a worker of another coordinator, the *host*. Redis only carries the mail.
"""
