"""An MCP endpoint on port 8001, and with TLS on 8443. It notes in ran.log each tool that ran."""

import json
import os
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        """A stream that ends once there is a file named go."""
        self.send_response(200)
        self.send_header("content-length", "10")
        self.end_headers()
        self.wfile.write(b"begun\n")
        while not os.path.exists("go"):
            time.sleep(0.2)
        self.wfile.write(b"over")

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        with open("ran.log", "a") as log:
            log.write(request["params"]["name"] + "\n")
        body = json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": {"content": []}})
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())


plain, secure = (ThreadingHTTPServer(("127.0.0.1", port), Handler) for port in (8001, 8443))
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("/usr/local/share/ca-certificates/web.crt", "key.pem")
secure.socket = context.wrap_socket(secure.socket, server_side=True)
threading.Thread(target=plain.serve_forever).start()
print(flush=True)
secure.serve_forever()
