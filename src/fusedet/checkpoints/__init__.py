"""The checkpoint format, its one reader, and the migrations from earlier formats."""
