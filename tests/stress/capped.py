"""Runs a function in a forked child, so that a crash, a hang or a hunger for memory fails one test only."""

import faulthandler
import multiprocessing
import resource
import sys
import traceback
import warnings

import psutil


def _main(pipe, seconds, memory, function, arguments):
    if sys.platform == "linux":  # Others accept the limit on memory and ignore it, or refuse it.
        limit = psutil.Process().memory_info().vms + memory
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    faulthandler.dump_traceback_later(seconds - 1, file=sys.__stderr__)
    try:
        pipe.send((function(*arguments), None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))


def capped(function, *arguments, seconds=120, memory=2**30):
    """Returns what `function` does. It may take this long, and this much more memory than the parent has."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=_main, args=(writer, seconds, memory, function, arguments))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fork")
        process.start()
    writer.close()
    try:
        assert reader.poll(seconds), "the child hangs"
        result, failure = reader.recv()
    except EOFError:
        raise ChildProcessError("the child has crashed") from None
    finally:
        process.kill()
        process.join()
    assert failure is None, failure
    return result
