import os
from pathlib import Path

from buildcache.store import Store


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def tree(root):
    """Each member's link target, or its bytes and whether it is executable."""

    def state(path):
        if path.is_symlink():
            return os.readlink(path)
        return (path.read_bytes(), path.stat().st_mode & 0o100) if path.is_file() else None

    return {str(path.relative_to(root)): state(path) for path in Path(root).rglob("*")}


def listing(cache):
    with Store(cache) as store:
        return store.listing()


def damage(session, content):
    """Change stored bytes, which must be incompressible."""
    session._context.cache.store.close()
    database = session.cache_dir / "cache.db"
    stored = database.read_bytes()
    assert content[:20] in stored
    database.write_bytes(stored.replace(content[:20], bytes(20)))
