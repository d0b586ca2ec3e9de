"""A web server that adds: GET /2/3 answers 5."""

from http.server import BaseHTTPRequestHandler, HTTPServer


def total(path: str) -> int:
    return sum(int(part) for part in path.split("/") if part)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"{total(self.path)}\n".encode())


if __name__ == "__main__":
    HTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
