"""Says whether a build would hit, without compiling or changing anything."""

from buildcache.engines import Engine
from buildcache.flow import lookup
from buildcache.flow.context import Context
from buildcache.flow.packs import usable_packs
from buildcache.keys.fingerprint import suits
from buildcache.keys.request import Request
from buildcache.keys.source import Source
from buildcache.report import Report


def explain(
    context: Context, source: Source, request: Request, engine: Engine, key: str | None
) -> Report:
    store = context.store
    for _, entry in lookup.candidates(store, source, request.digest):
        if suits(entry.parts, engine):
            return Report(fingerprint=entry.fingerprint)

    from buildcache.flow.analysis import analyse, why_missing

    analysis = analyse(source, request, engine)
    fingerprint = analysis.entry.fingerprint
    if store.entry(fingerprint) is not None:
        return Report(fingerprint=fingerprint)
    reasons = why_missing(store, analysis, key) + usable_packs(context.packs, engine)[1]
    return Report(outcome="miss", reasons=reasons, fingerprint=fingerprint)
