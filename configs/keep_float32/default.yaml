# `+keep_float32=default keep_float32.names=[net.blocks.7.attn]`. See docs/audit.md.
_target_: amp_guard.KeepFloat32
_convert_: all
names: []
