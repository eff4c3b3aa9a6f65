"""One reader per input format. `dispatch` selects the reader, and `adapters` converts objects."""
