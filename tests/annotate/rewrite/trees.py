"""Source trees for the rewriting tests."""

from annotate.rewrite import SourceTree, Target, plan_marks


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def snapshot(root):
    files = (path for path in root.rglob("*") if path.is_file() and ".git" not in path.parts)
    return {str(path.relative_to(root)): (path.read_bytes(), path.stat().st_mode) for path in files}


def plan(root, *callees):
    return plan_marks(SourceTree(root), [Target(callee) for callee in callees or ["f"]])
