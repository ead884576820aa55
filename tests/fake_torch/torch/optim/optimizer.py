import types

hooks = []


def register_optimizer_step_post_hook(hook):
    hooks.append(hook)
    return types.SimpleNamespace(remove=hooks.clear)


class SGD:
    def step(self):
        for hook in hooks:
            hook(self, (), {})
