// Compiled once per instruction set, with -DSAFE_OPS_ISA=<name> -DSAFE_OPS_<name>.
#include "draw_loop.h"
#include "line_loops.h"
#include "map_loops.h"
#include "norm_loops.h"
#include "pool_loops.h"
#include "top_loops.h"

#define SAFE_OPS_QUOTE(name) #name
#define SAFE_OPS_NAME(name) SAFE_OPS_QUOTE(name)

namespace safe_ops::cpu {

const Loops SAFE_OPS_ISA = {SAFE_OPS_NAME(SAFE_OPS_ISA),
                            map,
                            pack,
                            argmax,
                            top,
                            put,
                            pool,
                            unpool,
                            fold,
                            draw,
                            norm};

}  // namespace safe_ops::cpu
