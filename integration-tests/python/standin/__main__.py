"""Checks the Service Bus stand-in with Microsoft's SDK. Usage: standin MODULE CHECK"""

import faulthandler
import importlib
import sys

from common import TIMEOUT_SECONDS, create_admin_client, create_client

faulthandler.dump_traceback_later(3 * TIMEOUT_SECONDS, exit=True)
module, check = sys.argv[1:]
with create_client() as bus, create_admin_client() as manager:
    getattr(importlib.import_module(module), check)(bus, manager)
