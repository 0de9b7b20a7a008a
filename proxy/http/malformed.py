"""What a client is told about a request that cannot be parsed."""

from aiohttp.http_exceptions import BadHttpMethod, HttpProcessingError, LineTooLong

from proxy.exchange import EndedError, refusal

MAX_HEAD_BYTES = 64 * 1024
MAX_HEADERS = 256


def head_too_large() -> EndedError:
    return refusal(
        431,
        "bad_request",
        f"The request head is over the limit of {MAX_HEAD_BYTES} bytes or {MAX_HEADERS} headers. "
        "Send fewer or shorter headers, and put long data in the body.",
    )


def explain(error: BaseException) -> EndedError:
    """aiohttp's own text quotes the request, which may hold a key, so it only picks one of ours."""
    if isinstance(error, EndedError):
        return error
    cause = error.message.partition("\n")[0].lower() if isinstance(error, HttpProcessingError) else ""
    if isinstance(error, LineTooLong) or cause.startswith("too many headers"):
        return head_too_large()
    if isinstance(error, BadHttpMethod):
        message = "This is not an HTTP/1.1 request. Use http://, not https://, and a standard method."
    elif "content-length" in cause or "transfer-encoding" in cause:
        message = "The body's length is ambiguous. Send one Content-Length, or Transfer-Encoding: chunked."
    elif "chunk" in cause:
        message = "The chunked body is malformed. Each chunk is a hexadecimal size, CRLF, the data and CRLF."
    elif cause.startswith("missing 'host'"):
        message = "An HTTP/1.1 request needs a Host header. Add one."
    elif cause.startswith("duplicate"):
        message = "A header that may appear once, such as Host or Content-Type, is repeated. Send it once."
    else:
        message = "The request head is malformed. Check the request line, each header, and CRLF line ends."
    return refusal(400, "bad_request", message)
