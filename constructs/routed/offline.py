"""An environment in which cdk and boto3 can reach neither AWS nor the user's credentials.

`python -m routed.offline COMMAND...` runs a command in it.
"""

import os
import subprocess
import sys

ACCOUNT, REGION = "000000000000", "us-east-1"
DEAD_ENDPOINT = "http://127.0.0.1:9"


def offline_environment(endpoint: str = DEAD_ENDPOINT) -> dict[str, str]:
    """This process's environment, with every AWS call sent to `endpoint` under fake credentials."""
    dropped = ("AWS_", "CDK_DEFAULT_", "BOTO_")
    direct = ",".join(filter(None, (os.environ.get("NO_PROXY") or os.environ.get("no_proxy"), "127.0.0.1")))
    return {name: value for name, value in os.environ.items() if not name.startswith(dropped)} | {
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_REGION": REGION,
        "AWS_DEFAULT_REGION": REGION,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": direct,
        "no_proxy": direct,
        "CDK_DISABLE_CLI_TELEMETRY": "true",
        "CDK_DISABLE_VERSION_CHECK": "true",
        "CDK_NOTICES": "false",
        "JSII_SILENCE_WARNING_END_OF_LIFE_NODE_VERSION": "20",
        "UV_PYTHON_DOWNLOADS": "never",
    }


if __name__ == "__main__":
    sys.exit(subprocess.call(sys.argv[1:], env=offline_environment()))
