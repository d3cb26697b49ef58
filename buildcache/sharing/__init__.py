"""Moves entries between stores: bundles, kernel packs and the remote tier. See docs/format.md."""

from buildcache.sharing.bundles import Transfer, export_bundle, export_pack, import_bundle
from buildcache.sharing.packs import Pack
from buildcache.sharing.remote import Remote

__all__ = ["Pack", "Remote", "Transfer", "export_bundle", "export_pack", "import_bundle"]
