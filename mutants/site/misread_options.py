"""Makes torch act on other allocator options than those that it was given."""

import os
import re

from planting import wrap


def misread(torch, option, value=None, at_start=True, at_run_time=True):
    """`value` maps the given text to the one that takes effect. Without it, the option is ignored."""

    def rewritten(text):
        def replacement(found):
            return f"{option}:{value(found[1])}" if value else ""

        return re.sub(r",+", ",", re.sub(rf"\b{option}:(\[.*?\]|[^,]*)", replacement, text)).strip(",")

    if at_start:

        @wrap("putenv", os)
        def _(real, name, text):
            is_ours = os.fsdecode(name).endswith("ALLOC_CONF")
            real(name, rewritten(os.fsdecode(text)) if is_ours else text)

        os.environ.update(os.environ)  # a script has set its variable before it imports torch

    if at_run_time:

        @wrap("_set_allocator_settings", torch.cuda.memory)
        def _(real, text):
            real(rewritten(text))
