"""Seeded targets: any memories, engines, streams, banks and datapaths that the schema accepts."""

import numpy as np

import npu_sim

_KINDS = ("vector", "pooling", "table")
_STEPS = ["RESCALE", "CLAMP", "CAST", "TABLE"]
_ROUNDINGS = ["single", "truncate", "half-away", "half-even"]


class RandomTarget:
    def __init__(self, seed):
        self.rng = np.random.default_rng([seed, 15])

    def one_of(self, *choices):
        return choices[int(self.rng.integers(len(choices)))]

    def maybe(self, **fields):
        """Each field with even odds."""
        return {name: value for name, value in fields.items() if self.one_of(False, True)}

    def port(self):
        return {
            "bytes_per_cycle": self.one_of(1, 4, 16, 64),
            "read_latency_cycles": self.one_of(0, 4, 60),
            "write_latency_cycles": self.one_of(0, 4, 30),
            **self.maybe(ports=2, duplex=True, clock_mhz=self.one_of(200, 1200), pending_reads=8),
        }

    def on_chip(self, **fields):
        size = self.one_of(16, 64, 256) << 10
        return {"size_bytes": size, **self.port(), **self.maybe(banks=self.one_of(16, 32)), **fields}

    def memories(self):
        """One SRAM, or one for feature maps and one for weights; with or without an L2 behind them."""
        outer = self.one_of("external", "l2")
        tables = {"external": self.port() | self.maybe(direct_access=True)}
        if outer == "l2":
            tables["l2"] = self.on_chip(**self.maybe(keeps_weights=True))
        weights = self.maybe(keeps_weights=True, prefetch_layers=self.one_of(2, 5))
        if self.one_of(False, True):
            tables["sram"] = self.on_chip(filled_from=outer, holds=["inputs", "results"])
            tables["near"] = self.on_chip(filled_from=outer, holds=["weights"], **weights)
        else:
            tables["sram"] = self.on_chip(filled_from=outer, **weights)
        return tables

    def array(self, dataflow):
        array = {"dataflow": dataflow, **self.maybe(sparsity="2:4", int4_speedup=2)}
        if dataflow == "blocks":
            return {"array": array}
        array |= {"rows": self.one_of(8, 32), "columns": self.one_of(8, 16)}
        if dataflow == "stripes":
            array |= self.maybe(stripe_pixels=self.one_of(4, 32), min_stripe_cycles=8)
        return {"array": array, "macs_per_cycle": array["rows"] * array["columns"]}

    def engine(self, kind):
        pace = self.maybe(count=2, start_cycles=20, latency_cycles=9, reads_in_flight=self.one_of(2, 16))
        return {"kind": kind, "elements_per_cycle": self.one_of(0.5, 1, 16), **pace}

    def sums(self):
        """Narrow enough, at times, that sums overflow."""
        return {"accumulator_bits": self.one_of(12, 18, 32, 48), "overflow": self.one_of("wrap", "saturate")}

    def stages(self):
        rounding = {"rounding": self.one_of(*_ROUNDINGS)}
        stages = []
        for turn in range(self.one_of(1, 2, 2)):
            operands = {
                "operand_bits": self.one_of(16, 16, 24),
                **self.maybe(granularity=["layer", "channel"]),
            }
            stages += [
                {"name": f"add{turn}", "kind": "alu", "bits": self.one_of(32, 33), **operands},
                {"name": f"scale{turn}", "kind": "multiply", **rounding, **operands},
                {"name": f"relu{turn}", "kind": "relu"},
            ]
        stages += self.one_of([], [{"name": "lookup", "kind": "table", "entries": [257], **rounding}])
        return [*stages, {"name": "narrow", "kind": "convert", "bits": self.one_of(8, 16), **rounding}]

    def fields(self, has_stages):
        dataflow = self.one_of("blocks", "blocks", "stripes", "weight-stationary", "output-stationary")
        npu = self.array(dataflow) | self.maybe(count=self.one_of(2, 3), reads_in_flight=16)
        memories = self.memories()
        if dataflow == "stripes" and self.one_of(False, True, True):
            npu |= {"waits_for_input": True, "bus": self.maybe(atom_bytes=8, input_latency_cycles=20)}
            buffer = self.on_chip(holds=["inputs", "weights"], banks=16)
            memories = {"external": self.port(), "sram": buffer}
        engines = {kind: self.engine(kind) for kind in self.maybe(vector=0, pooling=0, table=0)}
        datapath = self.sums() | self.maybe(rounding=self.one_of(*_ROUNDINGS), multiplier_bits=16)
        if has_stages:
            engines["vector"] = self.engine("vector") | {"datapath": {"stages": self.stages()}}
            datapath = {"accumulator_bits": self.one_of(18, 34, 48), "overflow": "saturate"}
            datapath |= self.maybe(stages=[{"name": "truncate", "kind": "shift", "max_shift": 31}])
            datapath |= self.one_of({}, {"saturates_each_addition": True, "addition_channels": 8})
            if "pooling" in engines:
                engines["pooling"]["datapath"] = {"stages": [{"name": "pool", "kind": "pool", "bits": 16}]}
        else:
            for engine in engines.values():
                engine |= self.maybe(datapath=self.sums())
            if "vector" in engines:
                engines["vector"] |= self.maybe(operators=["ADD", "MUL", "AVG_POOL2D", *_STEPS])
            if dataflow == "stripes":
                # Such an array leaves to the host whatever lacks an engine, and `evaluate` has no host.
                engines = {kind: self.engine(kind) for kind in _KINDS} | engines
                engines["vector"].pop("operators", None)
        source = npu
        for name in filter(engines.__contains__, _KINDS):
            if (has_stages and name == "vector") or self.one_of(False, True, True):
                source["streams_into"], source = name, engines[name]
        if self.one_of(False, False, True):
            engines["mover"] = {"kind": "dma", **self.maybe(count=2, reads_in_flight=4)}
        if not has_stages and self.one_of(False, False, True):
            own = {"operators": ["DEPTHWISE_CONV2D", *_STEPS], **self.maybe(count=2, datapath=self.sums())}
            engines["second"] = {"kind": "mac_array", **own}
        return {"npu": npu, "engine": engines, "memory": memories, "datapath": datapath}


def random_target(seed):
    """Every third one has an output pipeline of stages."""
    fields = RandomTarget(seed).fields(has_stages=seed % 3 == 0)
    return npu_sim.load_target("reference", {"name": f"random-{seed}", **fields})
