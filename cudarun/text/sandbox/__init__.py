"""Runs chat templates in a process of their own.

A template is a program that comes with a checkpoint. Jinja's sandbox limits what it can reach, but not its
work: one expression can fill the memory, or compute for hours without releasing the interpreter. Only the
operating system can bound all of that, and only for a whole process.

That process imports this folder as a top-level package, so that it starts quickly and stays small. The
modules here therefore import each other relatively, and nothing else of cudarun.
"""
