"""torch's own samples of its ops."""

import torch


def op_infos():
    with torch.backends.__allow_nonbracketed_mutation():  # the import would lock torch's flags
        from torch.testing._internal.common_methods_invocations import op_db
    return op_db
