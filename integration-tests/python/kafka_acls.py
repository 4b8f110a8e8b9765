"""Grants the ACLs of the manual's table: kafka_acls.py HOST ROWS.

ROWS is JSON. Each row has a user, operations, a kind of resource and names. A name
that ends in `*` is a prefix.
"""

import json
import sys
import time

from confluent_kafka.admin import (
    AclBinding,
    AclBindingFilter,
    AclOperation,
    AclPermissionType,
    AdminClient,
    ResourcePatternType,
    ResourceType,
)

OPERATIONS = {operation.name.replace("_", ""): operation for operation in AclOperation}


def build_bindings(rows):
    for user, operations, kind, names, *_ in rows:
        for operation in operations.split(", "):
            for name in names.split(", "):
                yield AclBinding(
                    kind.upper(),
                    name.removesuffix("*"),
                    "PREFIXED" if name.endswith("*") else "LITERAL",
                    f"User:{user}",
                    "*",
                    OPERATIONS[operation.upper()],
                    "ALLOW",
                )


def main():
    admin = AdminClient({"bootstrap.servers": sys.argv[1]})
    expected_bindings = list(build_bindings(json.loads(sys.argv[2])))
    for future in admin.create_acls(expected_bindings).values():
        future.result()
    match_all = AclBindingFilter(
        ResourceType.ANY,
        None,
        ResourcePatternType.ANY,
        None,
        None,
        AclOperation.ANY,
        AclPermissionType.ANY,
    )
    # The controller responds before the broker has applied the ACLs.
    while len(admin.describe_acls(match_all).result()) < len(expected_bindings):
        time.sleep(0.05)


main()
