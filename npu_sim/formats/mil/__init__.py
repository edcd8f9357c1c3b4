"""Core ML programs: the text of a compiled `.mlmodelc`, and the protobuf of an `.mlpackage`."""
