"""A stand-in for Cloud Storage, kept in a local folder. Nothing that uses it opens a connection."""

import io
import os
import shutil
import uuid
from pathlib import Path

import fsspec
from etils.epath import backend, gpath
from orbax.checkpoint._src.path import gcs_utils

from reloom.store import locks


class Bucket(fsspec.AbstractFileSystem):
    """Has an object store's limits: no empty folders, no appending, and objects that appear only when closed."""

    protocol = "gs"
    cachable = False

    def __init__(self, root, **_):
        super().__init__()
        self.root = Path(root)

    def local(self, path):
        return self.root / "objects" / self._strip_protocol(os.fspath(path))

    def info(self, path, **_):
        name, local = self._strip_protocol(os.fspath(path)), self.local(path)
        if local.is_file():
            return {"name": name, "size": local.stat().st_size, "type": "file"}
        if "/" not in name or any(names for _, _, names in os.walk(local)):
            return {"name": name, "size": 0, "type": "directory"}
        raise FileNotFoundError(path)

    def ls(self, path, detail=True, **_):
        name = self.info(path)["name"]
        children = [f"{name}/{child}" for child in os.listdir(self.local(path))] if self.isdir(path) else [name]
        present = [child for child in children if self.exists(child)]
        return [self.info(child) for child in present] if detail else present

    def _open(self, path, mode="rb", **_):
        if mode == "rb":
            return io.BytesIO(self.local(path).read_bytes())
        assert mode == "wb", "objects can only be written whole"
        return _Upload(self, path, mode)

    def cp_file(self, source, target, **_):
        if self.isfile(source):
            self.pipe_file(target, self.cat_file(source))

    def rm(self, path, recursive=False, **_):
        if self.info(path)["type"] == "directory" and recursive:
            shutil.rmtree(self.local(path))
        else:
            self.local(path).unlink()


class _Upload(fsspec.spec.AbstractBufferedFile):
    """Like gcsfs's, it commits whenever it is closed: after an exception, and when it is collected."""

    def _upload_chunk(self, final=False):
        if final:
            draft, target = self.fs.root / uuid.uuid4().hex, self.fs.local(self.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(self.buffer.getvalue())
            draft.replace(target)
        return final  # False keeps the buffer.


def install(root, patch):
    """Redirects both ways that lead to gs://: epath's file system, and the TensorStore driver that Orbax picks."""
    bucket = Bucket(root)
    patch(gpath, "_is_tf_installed", lambda: False)
    patch(backend._FileSystemSpecBackend, "_get_filesystem", lambda _self, _name: bucket)
    patch(gcs_utils, "get_kvstore_for_gcs", lambda path: {"driver": "file", "path": str(bucket.local(path))})
    patch(gcs_utils, "_get_bucket_info", lambda _name: gcs_utils._BucketInfo())
    patch(gcs_utils, "_get_storage_client", None)  # Any other way to a real bucket fails.
    patch(gcs_utils, "_get_storage_control_client", None)
    patch(locks, "SETTLE_SECONDS", 0.01)
    return bucket
