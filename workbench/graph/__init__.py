"""Graphs as data: snapshots, runs and subgraphs. Nothing here runs one."""
