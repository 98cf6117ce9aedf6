"""Building a prepared dataset from its sources, and opening one."""
