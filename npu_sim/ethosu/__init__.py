"""Vela's command streams, decoded to a Program.

All operators share one arena, so an `ethos-u` operator finds there whatever an earlier NPU or CPU operator
left, whether or not the file lists it. State lies there too: an LSTM's, and the resource variables that
Vela moves onto a U85. A variable without a first value starts at its zero point, as in tflite-micro.

A U85 stream may gather, scatter and branch. An index outside its table is an error.
"""
