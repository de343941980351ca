"""What the HTTP API is measured against: a FastAPI route that does nothing, on the socket that the argument names."""

import gc
import socket
import sys

import uvicorn
import uvloop
from fastapi import FastAPI

app = FastAPI(openapi_url=None, telemetry={"tracing": False, "metrics": False, "logs": False})


@app.post("/")
async def nothing():
    pass


if __name__ == "__main__":
    # Whatever `holdkeeper serve` switches off or tunes is the same here.
    off = {"proxy_headers": False, "server_header": False, "access_log": False, "lifespan": "off", "ws": "none"}
    server = uvicorn.Server(uvicorn.Config(app, http="httptools", log_level="warning", **off))
    gc.freeze()
    gc.set_threshold(20_000)
    uvloop.run(server.serve([socket.socket(fileno=int(sys.argv[1]))]))
