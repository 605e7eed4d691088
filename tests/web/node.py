"""Run JavaScript on a bundle named `net`, under node."""

import json
import subprocess

from tests.conftest import require

_PRELUDE = """
import {{ load, TropcError }} from {loader};
const given = {given};
const refusal = async (step) => {{
  try {{ await step(); }} catch (error) {{
    if (error instanceof TropcError) return error.message;
    throw error;
  }}
}};
"""


def in_node(bundle, body, **given):
    """What `body` returns. It sees `load`, `TropcError`, `given`, and `refusal` for a step's message."""
    script = _PRELUDE.format(loader=json.dumps((bundle / "net.mjs").as_uri()), given=json.dumps(given))
    script += f"console.log(JSON.stringify(await (async () => {{ {body} }})()));"
    result = subprocess.run(
        [require("node"), "--input-type=module"], input=script, capture_output=True, text=True, cwd=bundle
    )
    assert not result.returncode, result.stderr
    return json.loads(result.stdout)
