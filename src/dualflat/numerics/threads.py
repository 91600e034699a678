"""A limit on the threads of NumPy's BLAS, which would compete with those of SciPy and XLA."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController


@cache
def _numpy_blas() -> ThreadpoolController:
    """Return the controller of the BLAS library that NumPy bundles, and of no other."""
    libraries = ThreadpoolController()
    paths = [library["filepath"] for library in libraries.info()]
    return libraries.select(filepath=[path for path in paths if "numpy" in path])


@contextmanager
def serial_numpy() -> Iterator[None]:
    """Run the BLAS that NumPy bundles on one thread.

    Its threads spin for a while after each product, and so take the cores from SciPy's own BLAS.
    That doubles the time of a sparse fit, whose thin products gain nothing from threads.
    """
    with _numpy_blas().limit(limits=1):
        yield
