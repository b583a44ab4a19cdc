"""Turns a message's Python code into a record of calls, without touching the program."""
