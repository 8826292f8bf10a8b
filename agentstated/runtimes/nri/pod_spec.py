"""The one thing that NRI does not tell, and the API server is asked for: a pod's first container."""

import json
import os
import ssl
from functools import cache
from http.client import HTTPException, HTTPSConnection
from pathlib import Path
from urllib.parse import quote

from agentstated.logs import log
from agentstated.runtimes.nri.describe import Pod

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_TIMEOUT = 2.0


@cache
def _trust() -> ssl.SSLContext:
    return ssl.create_default_context(cafile=_ACCOUNT / "ca.crt")


def first_container(pod: Pod) -> str | None:
    """Its name, which is never an init container's. None if that cannot be learned."""
    if not (host := os.environ.get("KUBERNETES_SERVICE_HOST")):
        return None
    try:
        port = int(os.environ.get("KUBERNETES_SERVICE_PORT", "443"))
        connection = HTTPSConnection(host, port, timeout=_TIMEOUT, context=_trust())
        try:
            # The kubelet renews the token.
            headers = {"Authorization": f"Bearer {(_ACCOUNT / 'token').read_text()}"}
            path = f"/api/v1/namespaces/{quote(pod.namespace, '')}/pods/{quote(pod.name, '')}"
            connection.request("GET", path, headers=headers)
            answer = connection.getresponse()
            if answer.status != 200:
                raise HTTPException(f"{answer.status} {answer.reason}")
            return str(json.load(answer)["spec"]["containers"][0]["name"])
        finally:
            connection.close()
    except (OSError, HTTPException, ValueError, LookupError) as error:
        log().warning(
            "cannot ask for a pod's first container, so each is taken for it",
            pod=f"{pod.namespace}/{pod.name}",
            cause=str(error),
        )
        return None
