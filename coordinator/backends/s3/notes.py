"""The notes of an S3 folder: objects among its sidecars."""

from coordinator.backends.s3.listing import children
from coordinator.backends.s3.transport import Body
from coordinator.repository.note_types import N, Note, note_name
from coordinator.repository.objects import Objects, etag_of


class S3Notes:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._bucket = objects.bucket
        self._known: dict[str, dict[str, tuple[str, bytes]]] = {}  # ETag and content, by kind and label.

    async def all(self, kind: type[N]) -> dict[str, N]:
        listed = await children(self._bucket, self._bucket.sidecar_key(note_name(kind, "")), accept=bool)
        known, found = self._known.setdefault(kind.kind, {}), {}
        for label in known.keys() - listed.keys():
            del known[label]
        for label, (etag, _) in listed.items():
            if label not in known or known[label][0] != etag:
                if not (answer := await self._objects.small(note_name(kind, label))):
                    continue
                # Kept at once, so that a pass which fails midway does not leave the next to start again.
                known[label] = etag_of(answer), answer["Content"]
            found[label] = kind.decode(known[label][1])
        return found

    async def get(self, kind: type[N], label: str) -> N | None:
        answer = await self._objects.small(note_name(kind, label))
        return kind.decode(answer["Content"]) if answer else None

    async def put(self, label: str, note: Note) -> None:
        key = self._bucket.sidecar_key(note_name(type(note), label))
        await self._bucket.call(
            "PutObject", Key=key, ContentType="application/json", body=Body.of_bytes(note.encode())
        )

    async def delete(self, kind: type[Note], label: str) -> None:
        await self._bucket.delete(self._bucket.sidecar_key(note_name(kind, label)))
