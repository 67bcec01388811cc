"""The types that fpmix's transforms hand each other."""
