"""buildcache beside its peers. See docs/benchmarks.md."""

import os

for name in [name for name in os.environ if name.startswith("BUILDCACHE_")]:
    del os.environ[name]
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
# An installed package has its bytecode, and a checkout gets it in the runs that warm the caches.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
