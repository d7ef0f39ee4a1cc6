"""Runs chat templates in a process of their own.

A template is a program that comes with a checkpoint. Jinja's sandbox limits what it can reach, but not its
work: one expression can fill the memory, or compute for hours without releasing the interpreter. Only the
operating system can bound all of that, and only for a whole process.

So that this process starts quickly and stays small, the modules here import nothing else of cudarun.
"""
