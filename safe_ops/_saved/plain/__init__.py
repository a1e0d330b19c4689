"""The plain engine: the guards in Python, with no listener inside torch.

It also runs where torch turns out not to call a hook that the native engine needs. It differs from
that engine in these ways.

The guards copy every tensor when it is saved, even inside a checkpoint.

The guards see less:

- They do not see what a checkpoint reads when it runs again. So backward raises whenever it needs
  the copy of a weight, or of an earlier tensor, and also recomputes something from before that
  write. A write to a tensor that a checkpoint closes over, and that no op saves, goes unseen.
- They notice a Function that recomputes and saves nothing only if the backward is inside the block.
- They notice that a checkpoint has drawn other noise only if it used torch's default generators.
- A ``StaleParameterWarning`` names the line of the backward, since that of the write is not known.
- ``diagnose()`` cannot name the line of a ``set_()``, which no function mode sees.
- Before torch 2.14, an in-place ``RReLU`` on a view makes backward raise.

Before torch 2.10 it needs the extension in order to look inside a node. With none, an in-place op
of ours hands no copy to a producer that runs under a guard, and the write is treated as stock's
would be.

If the ``ctx`` objects of many Functions share one list, it is searched for each of them, which
takes quadratic time.
"""
