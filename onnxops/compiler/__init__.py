"""Turns a graph into plans for the CPU: it rewrites, traces, lowers, schedules, and generates C."""
