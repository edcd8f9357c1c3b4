"""`python -m npu_sim.kernels` fills the cache ahead of time, as for a container image."""

from npu_sim import files
from npu_sim.kernels import isa, library

if __name__ == "__main__":
    chosen = isa.choose()
    library.load(chosen)
    if not library.is_cached(chosen):
        raise SystemExit(f"cannot write to {files.cache_folder()}; set {files.CACHE_VARIABLE}")
    print(f"the {chosen.name} kernels are in {files.cache_folder()}")
