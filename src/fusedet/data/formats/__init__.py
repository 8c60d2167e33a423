"""One reader for each label format. Each gives `RawData`, or None if it finds no files of its."""
