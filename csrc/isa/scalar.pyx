include "isa_module.pxi"
