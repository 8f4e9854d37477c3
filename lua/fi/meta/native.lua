---@meta fi.native
-- What the bindings give to the Lua files beside them. This module is no part of the API.
-- luacheck: no unused (declarations have no bodies)

local native = {}

---The names of the common options.
---@type string[]
native.options = {}

---The names of the options that single bindings declare.
---@type string[]
native.own_options = {}

---Those of each kind of handle, by its name.
---@type table<string, { methods: table<string, function>, fields: table<string, function> }>
native.metatables = {}

---@class fi.native.DtypeTraits
---@field bits integer
---@field kind "float"|"signed"|"unsigned"|"bool"
---@field safetensors? string its name in that format
---@field numpy? string its descriptor, without the byte order
---@field digits integer the significant ones that a float prints with
---@field tolerance number relative, between the outputs of a tuner's candidates; 0 unless it is a float
---@field least_step number between the subnormals of a float narrower than f32, or else 0

---The rows of runtime/core/dtype_table.h.
---@type table<fi.Dtype, fi.native.DtypeTraits>
native.dtypes = {}

---The elements in row-major order, little-endian.
---@param tensor fi.Tensor
---@return string
function native.get_bytes(tensor) end

---@param tensor fi.Tensor
---@param bytes string
---@param big_endian? boolean
function native.set_bytes(tensor, bytes, big_endian) end

---A new tensor, in one call, since a file may hold very many small ones.
---@param shape integer[]
---@param bytes string
---@param big_endian boolean?
---@param dtype fi.Dtype
---@param device fi.Device
---@return fi.Tensor
function native.from_bytes(shape, bytes, big_endian, dtype, device) end

---@param dtype fi.Dtype
---@return integer bytes
function native.dtype_size(dtype) end

---@param code integer a Unicode code point
---@return integer cells that it takes on a terminal, whatever the host's locale
function native.width(code) end

---Replaces the file atomically with all that `write` puts. An error, of either, gives only its cause.
---@param path string
---@param write fun(put: fun(bytes: string): true?, string?)
function native.save(path, write) end

---The same for a zip archive. With a name and the size that is to come, `put` starts a member.
---@param path string
---@param write fun(put: fun(bytes: string, name?: string, size?: integer): true?, string?)
---@param compress boolean
function native.save_zip(path, write, compress) end

---@class fi.native.Member as its archive states it
---@field name string
---@field place integer of its record in the central directory
---@field checksum integer
---@field flags integer
---@field method integer of compression

---@class fi.native.Archive it may be closed
---@field members fun(self: fi.native.Archive): fi.native.Member[]
---@field open fun(self: fi.native.Archive, start: integer, packed: integer, deflated: boolean) a member's bytes
---@field read fun(self: fi.native.Archive, count: integer): string fewer bytes only at the member's true end
---@field checksum fun(self: fi.native.Archive): integer of what was read since then

---@param path string
---@return fi.native.Archive
function native.open_zip(path) end

---Decodes the value at the start of `source`, strictly.
---@param source string
---@param null table stands for null
---@param object table the metatable of objects
---@param array table that of arrays
---@return any value nil after a failure
---@return integer at the byte after the value and any space, or that of the failure
---@return string? wanted what should be there
---@return string? repeated or else the key that came twice
function native.decode_json(source, null, object, array) end

---@class fi.native.Packed a list of i32 that never changes

---A list of `count` entries. Those from `first` to `last` are from `values`, and the others from `list`.
---@param list? fi.native.Packed
---@param count integer
---@param values integer[]
---@param first integer
---@param last integer
---@return fi.native.Packed
function native.pack(list, count, values, first, last) end

---@param list fi.native.Packed
---@param array integer[]
---@return integer[] array with the list's entries after its own
function native.unpack(list, array) end

---The name that is the fewest edits from `word`.
---@param word string
---@param names string[]
---@return integer position 0 if there are no names
---@return boolean is_near whether it may be what was meant
function native.nearest(word, names) end

return native
