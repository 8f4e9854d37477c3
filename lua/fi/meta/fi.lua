---@meta fi
-- The API, for editors and type checkers. Dimensions and positions count from 1; what index tables hold
-- counts from 0.
-- luacheck: no unused (declarations have no bodies)

---@alias fi.Dtype "f16"|"bf16"|"f32"|"f64"|"e4m3"|"e5m2"|"i32"|"i64"|"u8"|"bool"|"e8m0"|"i8"|"i16"|"u16"|"u32"|"u64"
---@alias fi.Device "cpu"|"cuda"|"cuda:0"|string
---@alias fi.Indices integer[]|fi.Tensor an array, or an i32 or i64 tensor on any device

---@class fi
---@field version string
local fi = {}

-- Options

---@class fi.StreamOptions
---@field stream? fi.Stream the default is the current stream

---@class fi.DeviceOptions
---@field device? fi.Device the default is fi.device()

---@class fi.LoadOptions: fi.DeviceOptions
---@field only? string[] the tensors to load; the others may have any dtype
---@field max_unpacked? integer bytes that the compressed arrays of a .npz may take; 4 GiB

---@class fi.NpzOptions
---@field compress? boolean

---@class fi.TensorOptions: fi.StreamOptions, fi.DeviceOptions

---@class fi.EmptyOptions: fi.TensorOptions
---@field temporary? boolean each replay writes it before reading it, so a capture may reuse its memory

---@class fi.CaptureOptions: fi.StreamOptions
---@field pool? fi.Graph a graph to share temporaries' memory with; their replays then take turns

---@class fi.RandomOptions: fi.TensorOptions
---@field seed? integer without one, each call gives new values

---@class fi.Tolerances: fi.StreamOptions
---@field rtol? number 1e-5, or 0 for integers
---@field atol? number 1e-8

---@class fi.NewStreamOptions: fi.DeviceOptions
---@field priority? integer 0; a lower number runs first

---@class fi.LaunchOptions: fi.StreamOptions
---@field pdl? boolean false turns programmatic dependent launch off

-- Devices

---@class fi.DeviceInfo
---@field name string
---@field arch integer the compute capability, such as 90; 0 for the CPU
---@field sms integer
---@field shared_per_block integer bytes
---@field shared_per_sm integer bytes
---@field memory integer bytes
---@field free_memory integer bytes
---@field reserved_memory integer bytes that fi's pool has from the GPU, in use or not
---@field bandwidth number nominal, in bytes a second
---@field clock number of an SM, in hertz

---The default device: the first GPU, else the CPU, as FIRT_DEVICE allows.
---
---    print(fi.device())
---@return fi.Device
function fi.device() end

---Each GPU, then "cpu".
---@return fi.Device[]
function fi.devices() end

---@param device? fi.Device
---@return fi.DeviceInfo
function fi.device_info(device) end

---The kernels that this process has compiled, and those that it found in the cache.
---@return { compiled: integer, cache_hits: integer }
function fi.jit_counts() end

---What live tensors and plans hold, on all devices.
---@return integer
function fi.bytes_in_use() end

---A monotonic clock.
---@return number seconds
function fi.now() end

-- Tensors

---@class fi.Tensor
---@field shape integer[]
---@field strides integer[] in elements
---@field dtype fi.Dtype
---@field device fi.Device
local Tensor = {}

---A tensor of these values.
---
---    print(fi.tensor({ { 1, 2 }, { 3, 4 } }, "f16", { device = "cpu" }))
---@param values table|number|boolean nested arrays; a bare value gives no dimensions
---@param dtype? fi.Dtype f32
---@param options? fi.TensorOptions
---@return fi.Tensor
---@overload fun(values: table|number|boolean, options: fi.TensorOptions): fi.Tensor
function fi.tensor(values, dtype, options) end

---A tensor whose values are whatever its memory held.
---
---    local out = fi.empty({ 4, 8, 64 }, "bf16")
---@param shape integer[]
---@param dtype? fi.Dtype f32
---@param options? fi.EmptyOptions
---@return fi.Tensor
---@overload fun(shape: integer[], options: fi.EmptyOptions): fi.Tensor
function fi.empty(shape, dtype, options) end

---A tensor of zeros.
---
---    print(fi.zeros({ 2, 3 }, "i32"))
---@param shape integer[]
---@param dtype? fi.Dtype f32
---@param options? fi.TensorOptions
---@return fi.Tensor
---@overload fun(shape: integer[], options: fi.TensorOptions): fi.Tensor
function fi.zeros(shape, dtype, options) end

---A tensor of one value.
---
---    print(fi.full({ 2, 3 }, 0.5, "f16"))
---@param shape integer[]
---@param value number|boolean
---@param dtype? fi.Dtype f32
---@param options? fi.TensorOptions
---@return fi.Tensor
---@overload fun(shape: integer[], value: number|boolean, options: fi.TensorOptions): fi.Tensor
function fi.full(shape, value, dtype, options) end

---Standard normal values. A seed gives the same ones, to rounding, on each device.
---
---    print(fi.randn({ 2, 3 }, "bf16", { seed = 1 }))
---@param shape integer[]
---@param dtype? fi.Dtype f32
---@param options? fi.RandomOptions
---@return fi.Tensor
---@overload fun(shape: integer[], options: fi.RandomOptions): fi.Tensor
function fi.randn(shape, dtype, options) end

---Whether |a - b| <= atol + rtol * |b| everywhere. NaN never passes; equal infinities do.
---
---    local x = fi.randn { 8 }
---    print(fi.allclose(x:to "f16", x, { rtol = 1e-3, atol = 1e-4 }))
---@param a fi.Tensor
---@param b fi.Tensor
---@param options? fi.Tolerances
---@return boolean
function fi.allclose(a, b, options) end

---A dense copy in another dtype, on another device, or both.
---
---    print(fi.randn({ 4 }):to("f16", "cpu"))
---@param target fi.Dtype|fi.Device
---@param options? fi.StreamOptions
---@return fi.Tensor
---@overload fun(self: fi.Tensor, a: fi.Dtype|fi.Device, b: fi.Dtype|fi.Device, options?: fi.StreamOptions): fi.Tensor
function Tensor:to(target, options) end

---Nested arrays of floats, integers or booleans, as the dtype has it.
---
---    print(fi.tensor({ { 1, 2 }, { 3, 4 } }):totable()[2][1])
---@return any
function Tensor:totable() end

---The only element: a float, an integer or a boolean, as the dtype has it.
---
---    print(fi.tensor({ 5, 6 }):select(1, 2):item())
---@return any
function Tensor:item() end

---Writes another tensor's values into this one.
---
---    print(fi.empty({ 2 }, "f16"):copy(fi.tensor { 1, 2 }))
---@param source fi.Tensor of the same shape, and any dtype, strides and device
---@param options? fi.StreamOptions
---@return fi.Tensor self
function Tensor:copy(source, options) end

---Writes one value everywhere.
---
---    print(fi.empty({ 2, 2 }):fill(7))
---@param value number|boolean
---@param options? fi.StreamOptions
---@return fi.Tensor self
function Tensor:fill(value, options) end

---A dense copy.
---
---    print(fi.zeros({ 2, 3 }):transpose(1, 2):clone().strides[1])
---@param options? fi.StreamOptions
---@return fi.Tensor
function Tensor:clone(options) end

---The same memory in another shape, or as another dtype.
---
---    print(fi.tensor({ 1, 2, 3, 4, 5, 6 }):view { 2, -1 })
---@param shape integer[]|fi.Dtype one size may be -1
---@return fi.Tensor view
function Tensor:view(shape) end

---`n` positions of a dimension, from `first`. Both count from 1.
---
---    local t = fi.tensor { { 1, 2, 3 }, { 4, 5, 6 } }
---    print(t:narrow(2, 2, 2))
---@param dim integer
---@param first integer
---@param n integer
---@return fi.Tensor view
function Tensor:narrow(dim, first, n) end

---One position of a dimension. Both count from 1.
---
---    local t = fi.tensor { { 1, 2, 3 }, { 4, 5, 6 } }
---    print(t:select(1, 2))
---@param dim integer
---@param position integer
---@return fi.Tensor view without that dimension
function Tensor:select(dim, position) end

---Swaps two dimensions.
---
---    local t = fi.tensor { { 1, 2, 3 }, { 4, 5, 6 } }
---    print(t:transpose(1, 2))
---@param a integer
---@param b integer
---@return fi.Tensor view
function Tensor:transpose(a, b) end

---Views, plans, graphs and queued work keep the memory for as long as they need it.
---
---    local t = fi.empty { 1024, 1024 }
---    t:free()
function Tensor:free() end

-- Files

---A path that ends in .npy gives one tensor, and any other gives tensors by name. But for .npz, it is safetensors: a file,
---the .index.json of shards, or a folder that has model.safetensors or its index.
---
---    local path = os.tmpname()
---    fi.save(path, { weights = fi.randn { 2, 2 } })
---    print(fi.load(path).weights)
---    os.remove(path)
---@param path string
---@param options? fi.LoadOptions
---@return any tensors
---@return table<string, string>? metadata
function fi.load(path, options) end

---Writes safetensors, or by the path's ending .npz, or one tensor as .npy. Another format's, such as .pt, is an error.
---
---    local path = os.tmpname()
---    fi.save(path, { weights = fi.randn { 2, 2 } })
---    print(fi.load(path).weights)
---    os.remove(path)
---@param path string
---@param tensors table<string, fi.Tensor>|fi.Tensor one tensor for .npy
---@param metadata? table<string, string>|fi.NpzOptions options for .npz
function fi.save(path, tensors, metadata) end

-- Streams, events and graphs

---@class fi.Stream
---@field device fi.Device
local Stream = {}

---@class fi.Event
local Event = {}

---@class fi.Graph
local Graph = {}

---A new stream.
---
---    local urgent = fi.stream { priority = -1 }
---    local t = fi.zeros({ 4 }, { stream = urgent })
---@param options? fi.NewStreamOptions
---@return fi.Stream
function fi.stream(options) end

---@param device? fi.Device
---@return fi.Stream
function fi.current_stream(device) end

---Calls `fn(...)` with `stream` current, and returns its results.
---
---    local t = fi.on(fi.stream(), function() return fi.zeros { 4 } end)
---@param stream fi.Stream
---@param fn function
---@param ... any
---@return any ...
function fi.on(stream, fn, ...) end

---Waits for a device or, with none given, for all that this Lua state has used.
---
---    local t = fi.randn { 1024 }
---    fi.sync()
---@param device? fi.Device
function fi.sync(device) end

---Records the ops that `fn` queues, without running them.
---
---    local x, y = fi.randn { 4 }, fi.empty { 4 }
---    local graph = fi.capture(function() y:copy(x) end)
---    graph:replay()
---@param fn function
---@param options? fi.CaptureOptions
---@return fi.Graph graph
---@return any ... what `fn` returned
function fi.capture(fn, options) end

---An event behind the work that is queued so far.
---
---    local s = fi.current_stream()
---    local start = s:record()
---    s:sleep(2)
---    print(start:elapsed(s:record()))
---@return fi.Event
function Stream:record() end

---Later work on this stream waits; the host does not.
---
---    local a, b = fi.stream(), fi.stream()
---    b:wait(a:record())
---@param other fi.Event|fi.Stream
function Stream:wait(other) end

---Waits for the stream's work.
---
---    fi.current_stream():sync()
function Stream:sync() end

---Keeps the stream busy, so that work can be queued behind it.
---@param milliseconds number
function Stream:sleep(milliseconds) end

function Stream:free() end

---Waits for both events.
---
---    local s = fi.current_stream()
---    local start = s:record()
---    s:sleep(2)
---    print(start:elapsed(s:record()))
---@param later fi.Event
---@return number milliseconds
function Event:elapsed(later) end

function Event:free() end

---Queues the recorded ops, on the tensors that they were recorded with.
---
---    local x, y = fi.randn { 4 }, fi.empty { 4 }
---    local graph = fi.capture(function() y:copy(x) end)
---    graph:replay()
---@param options? fi.StreamOptions
function Graph:replay(options) end

function Graph:free() end

return fi
