"""A file for pytest only defines its tests, and run as a program would pass whatever the solution does."""

import ast


def calls_of_tests(tree: ast.Module) -> str:
    """Returns the lines to add that call them."""
    called = names_read(tree)
    owners = {"": tree.body}
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and node.name.startswith("Test") and not node.bases:
            owners[f"{node.name}()."] = node.body
    lines = []
    for owner, body in owners.items():
        for node in body:
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name.startswith("test"):
                call = f"{owner}{node.name}()"
                if node.name not in called:
                    lines.append(call if isinstance(node, ast.FunctionDef) else f"__import__('asyncio').run({call})")
    return "".join(f"\n{line}" for line in lines)


def names_read(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
