"""Conversations for the HTTP target."""

from collections.abc import Iterator

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, RST_STREAM, SETTINGS, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = 0, 1, 3, 4, 6, 7, 8, 9
END_STREAM = ACK = 1
END_HEADERS = 4

HTTP1 = [
    "GET /?a=b HTTP/1.1\nHost: [::1]:80\nOrigin: http://[::1]:80\nX-Api-Key: key\n\nHEAD /s HTTP/1.1\n\n",
    "POST /s HTTP/1.1\nAuthorization: Bearer key\nExpect: 100-continue\nContent-Length: 2\n\n{}GET /h HTTP/1.1\n\n",
    "POST /r HTTP/1.1\nConnection: Upgrade\nUpgrade: h2c\nTransfer-Encoding: chunked\n\n2;x=y\n{}\n0\nA: b\n\n",
    "OPTIONS / HTTP/1.1\nOrigin: https://app.example\nAccess-Control-Request-Headers: a, b\n\n",
    "GET http://localhost/a HTTP/1.0\nConnection: keep-alive\nSec-Fetch-Site: none\nForwarded: a\n\n",
]


def frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return len(payload).to_bytes(3, "big") + bytes([kind, flags]) + stream.to_bytes(4, "big") + payload


def head(method: str, path: str, **more: str) -> bytes:
    """As literals, which need no table."""
    fields = {":method": method, ":scheme": "http", ":path": path, ":authority": "localhost", **more}
    return b"".join(b"\0%c%b%c%b" % (len(k), k.encode(), len(v), v.encode()) for k, v in fields.items())


def http2_conversations() -> Iterator[bytes]:
    def get(stream: int, path: str) -> bytes:
        return frame(HEADERS, END_HEADERS | END_STREAM, stream, head("GET", path))

    post = head("POST", "/s", expect="100-continue", origin="https://app.example")
    upload = frame(HEADERS, 0, 1, post[:9]) + frame(CONTINUATION, END_HEADERS, 1, post[9:]) + frame(DATA, 0, 1, b"{")
    yield upload + get(3, "/a") + frame(DATA, END_STREAM, 1, b"}")
    yield get(1, "/h") + get(3, "/h") + frame(RST_STREAM, 0, 1, bytes(4)) + frame(GOAWAY, 0, 0, bytes(8))
    yield get(1, "/r") + get(3, "/") + frame(PING, ACK, 0, bytes(8)) + get(5, "/s")
    yield frame(SETTINGS, 0, 0, b"\0\4\0\0\0\0") + get(1, "/s") + frame(WINDOW_UPDATE, 0, 1, b"\0\0\0\1")


def http_seeds() -> Iterator[list[bytes]]:
    http1 = [text.replace("\n", "\r\n").encode() for text in HTTP1]
    http2 = [PREFACE + frame(SETTINGS, 0, 0) + frames for frames in http2_conversations()]
    for conversation in http1 + http2:
        yield [b"\0\6\x28", conversation]
