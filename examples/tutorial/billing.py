"""Bills the orders that shardmux posts to it. It has a bug: one order of customer-7 fails until the file `fixed` exists."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Billing(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        order = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if order["customer"] == "customer-7" and order["n"] == 1 and not Path("fixed").exists():
            self.answer(422, "unknown currency")
            return
        with Path("bills.txt").open("a") as bills:
            bills.write(f"{order['customer']} order {order['n']}: {order['cents']} cents\n")
        self.answer(200, "billed")

    def answer(self, status: int, words: str) -> None:
        self.send_response(status)
        self.end_headers()
        self.wfile.write(words.encode())

    def log_message(self, format: str, *args: object) -> None:
        pass


ThreadingHTTPServer(("127.0.0.1", 8080), Billing).serve_forever()
