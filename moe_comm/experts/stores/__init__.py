"""The owners of the experts' weights. There is one store for each form that they take, and nothing else asks which.

`base` has the interface, and `choice` finds a layer's store. The forms are plain stacks (`stack`), the DTensors of FSDP
or of a framework (`fsdp`), a list of modules (`module_list`), and stacks with LoRA's matrices (`lora`).

To add a form, derive from the nearest store, and set the layer's `store_type` to the new class.
"""
