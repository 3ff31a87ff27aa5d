"""Graphs as data: snapshots, runs, lineage, diffs and subgraphs. Nothing here runs one."""
