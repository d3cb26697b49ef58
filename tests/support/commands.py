import os
import warnings

from tests.support.trees import write


def program(path, text):
    write({path: text})
    os.chmod(path, 0o755)


def quietly(session, command, **declared):
    """The report, and the warnings as one text."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = session.exec(command, **declared).report
    return report, " ".join(str(one.message) for one in caught)
