"""The cures that the guards advise. tests/guard/siblings.py applies each to two programs or more.

No cure may cut a gradient, or change the forward, unless it says so.
"""

ACTIVATION = (
    "Only the activation needs it. Use its Safe module, such as safe_ops.SafeReLU, or "
    'call safe_ops.patch() (with ops="all" for other than ReLU and LeakyReLU).'
)
CLONE_OUTPUT = (
    "The op that made it needs it back. Go on with a clone() of its output, as in "
    "y = op(x).clone()."
)
READ_CLONE = "The op that saved it needs it back. Let that op read a clone, as in op(x.clone())."
OUT_OF_PLACE = (
    "Or write out of place (x = x + ..., inplace=False), unless another name or view reads the "
    "tensor after the write: that alias would keep the old values, which changes the forward."
)
IN_PIECES = (
    "The write changes only a part, but any write counts. Or keep the parts apart, and join them "
    "with torch.stack() or torch.cat()."
)
PROTECT = "Or run under safe_ops.protect()."

# Never advise moving the step after both backward calls: each loss then leaks into the
# other's gradients, and a GAN mistrains with no error.
TWO_LOSSES = (
    "Give each loss its own parameters with loss.backward(inputs=...), before any step, and with "
    "retain_graph=True in all but the last. Or run a second forward after the step, and give "
    "the first loss a detach() of what it should not train. If both losses are meant to train the "
    "weight that changed, only that second forward will do."
)
SAME_WEIGHTS = (
    "Both losses train the weights that the step has changed. Add the losses, and call backward() "
    "once, before the step. Or, for a step after each, run a second forward after the first step."
)
WRITTEN_TOO_SOON = (
    "The weight changed before any backward had used this graph. Call backward() on each loss "
    "before that write: gradients add up until you clear them. If the write has to come first, let "
    "the forward read a clone, as in weight.clone(). If that forward only gives a constant, "
    "such as a target, run it under torch.no_grad()."
)
PARAMETER = (
    f"Do two losses share a forward? {TWO_LOSSES} Or does a tensor bring a finished step's graph "
    "into this one? Then detach() it between the steps. diagnose() tells which."
)

CARRIED = (
    "{tensor} brings a finished step's graph into this one. If it is state or data, detach() it "
    "between the steps{where}. Later losses then no longer train what made it. If they should, "
    "compute it again in each step instead."
)
GROWING = (
    "Should each step start with an empty `{items}`? Then clear it between the steps, as in "
    "{items}.clear(): entries that are only detached still change the result. Otherwise:"
)
CACHED_WEIGHT = (
    "A block of parametrize.cached() has kept this weight, with the graph of a finished step. Move "
    "that block inside the loop, around the forward of one step."
)
PRUNED = (
    "Pruning rebuilds {name} in a forward pre-hook. That hook does not run, because the layer is "
    "read and never called. Rebuild it before each forward, as in {name} = {name}_orig * "
    "{name}_mask."
)
UNHOOKED = (
    "A forward pre-hook rebuilds {name} from the layer's parameters. That hook does not run, "
    "because the layer is read and never called. Use the form in torch.nn.utils.parametrizations, "
    "which rebuilds it whenever it is read."
)
DROP_RETAIN_GRAPH = "In any case, drop retain_graph=True."
SHARED_FORWARD = (
    "The earlier backward has freed what this loss shares with it. If both losses should train "
    "that part, pass retain_graph=True to the earlier one, or add the losses and call backward() "
    "once. If only this one should, as with a GAN's generator, give the earlier loss a detach() "
    "of what they share."
)
REENTRANT = (
    "A reentrant checkpoint runs a backward of its own, which frees the graph of any computed "
    "tensor that it closes over. Pass use_reentrant=False, or pass that tensor as an argument."
)
DERIVATIVE = (
    "The loss uses the result of that call. Pass create_graph=True to it. With retain_graph=True "
    "alone the error goes, but that result is then a constant, and trains nothing."
)

HOOKED = (
    "A backward hook forbids writes to its module's input and output. Write to a clone() of it."
)
LOST_HOOK = (
    "A write to a view drops the hooks on it, and sharded training needs its hook to gather the "
    "weights for backward. Write to a clone() of it."
)
VIEW = "Take a clone() of the view before the write. The two then no longer share their values."
NO_GRAD_VIEW = (
    "Make the view outside torch.no_grad(). Or clone() it before the write, if the write need not "
    "reach its base, nor the gradient."
)
LEAF = (
    "To update {leaf}, as an optimizer does, write inside `with torch.no_grad():`. To compute with "
    "it, write out of place (inplace=False, x = x + ...), which leaves it as it is."
)
LEAF_FROM_TRAINED = (
    "The value that is written has a gradient. To train what made it, work out of place: write it "
    "into a clone() of {leaf}, and compute with that clone in its place. A write inside "
    "`with torch.no_grad():` also runs, but then no gradient reaches that value, and its training "
    "stops."
)
INFERENCE_WEIGHT = (
    "Make this weight under torch.no_grad() instead of torch.inference_mode(). Or replace it "
    "before you build the optimizer, as in layer.weight = nn.Parameter(layer.weight.clone())."
)
UNDECLARED = (
    "The Function {function} overwrites its input, and autograd is not told. Give it a clone(), "
    "or let its forward work on one. If the caller is meant to get the new values, return that "
    "tensor and pass it to ctx.mark_dirty(), with a backward for that change."
)
INFERENCE = (
    "Make it under torch.no_grad() instead of torch.inference_mode(), or clone() it outside "
    "inference mode before you use it."
)
BACKWARD_WRITE = (
    "A backward or a hook may overwrite neither its incoming gradient nor a tensor that is needed "
    "again. Write out of place there, or to a clone(), and return that."
)
CTX_ATTRIBUTE = "Autograd does not check what a ctx keeps. Keep a clone() of it in ctx."

_RERUN = "A checkpoint runs again in backward, and reads state as it is then."
WRITTEN_STATE = f"{_RERUN} Pass it a clone() of that state as an argument."
OWN_STATE = (
    f"{_RERUN} This one changes that state itself. Move the change out of it, or turn caches off, "
    "as with use_cache=False."
)
UNKNOWN_STATE = (
    f"{_RERUN} We cannot tell which state differs. Pass a variable or a flag as an argument, or "
    "call backward() before changing it."
)
NOISE = (
    "A checkpoint runs again in backward, and needs the random state of its first run. Drop "
    "preserve_rng_state=False. That does not cover a generator of your own: draw from it outside "
    "the checkpoint, and pass the noise as an argument."
)
REBOUND = (
    "The checkpoint needs that tensor as it was when an op saved it. Leave its .data alone until "
    "backward is over. If a hook has to release a weight, pass use_reentrant=True, and gather the "
    "weight again before its layer's backward."
)
LEAK = (
    "A reentrant checkpoint first runs with no graph, and gives a history only to what it returns. "
    "Pass use_reentrant=False, or return that tensor. If no gradient is meant, detach() it."
)
AUTOCAST_CACHE = (
    "Under autocast, a forward reuses the casts of an earlier one, and its recomputation makes "
    "them anew. If that is the difference, pass cache_enabled=False to torch.autocast."
)
EARLY_STOP = (
    "The recomputation stops before RReLU has drawn its noise. Run the forward inside "
    "`with torch.utils.checkpoint.set_checkpoint_early_stop(False):`."
)


def joined(*parts: str | bool | None) -> str:
    return " ".join(part for part in parts if isinstance(part, str) and part)
