"""Work on clients' JSON schemas, in child processes.

A schema of one kilobyte can take hours or gigabytes, in native code that no thread can interrupt.
Only a process can be bounded and ended.
"""
