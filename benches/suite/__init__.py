"""Compares rbc with its peers. docs/performance.md has the method."""
