-- The safetensors format: the length of a JSON header, the header, and then the tensors' bytes with no gaps.
local file = require "fi.internal.file"
local json = require "dkjson"
local native = require "fi.native"

local safetensors = {}

local LONGEST_HEADER = 100000000 -- the format's own limit
local METADATA = "__metadata__"

---@type table<fi.Dtype, string>
local CODES = {
  f16 = "F16",
  bf16 = "BF16",
  f32 = "F32",
  f64 = "F64",
  e4m3 = "F8_E4M3",
  e5m2 = "F8_E5M2",
  i32 = "I32",
  i64 = "I64",
  u8 = "U8",
  bool = "BOOL",
}
---@type table<string, fi.Dtype>
local DTYPES = {}
for dtype, code in pairs(CODES) do
  DTYPES[code] = dtype
end

-- The metatables by which decoded values are told apart.
local OBJECT, ARRAY = {}, {}

---@class fi.safetensors.Entry
---@field name string
---@field dtype fi.Dtype
---@field shape integer[]
---@field first integer the offset of its bytes in the data
---@field last integer the offset after them

---@param input file*
---@return table<string, any>
local function read_header(input)
  local length = string.unpack("<i8", file.read(input, 8, "the header's length"))
  if length < 0 or length > LONGEST_HEADER then
    file.fail("not a safetensors file: it claims a header of more than %d bytes", LONGEST_HEADER)
  end
  local text = file.read(input, length, "the header")
  local decoded, header, after, why = pcall(json.decode, text, 1, json.null, OBJECT, ARRAY)
  if not decoded or why then
    file.fail("the header is not valid JSON: %s", why or header)
  elseif getmetatable(header) ~= OBJECT or text:find("%S", after) then
    file.fail "the header must be one JSON object"
  end
  return header
end

---@param metadata any
---@return table<string, string>?
local function check_metadata(metadata)
  if metadata == nil or metadata == json.null then
    return nil
  elseif getmetatable(metadata) ~= OBJECT then
    file.fail("%s must be an object", METADATA)
  end
  for key, value in pairs(metadata) do
    if type(key) ~= "string" or type(value) ~= "string" then
      file.fail("%s must hold strings, but its '%s' is a %s", METADATA, key, type(value))
    end
  end
  return setmetatable(metadata, nil)
end

---@param name any
---@param fields any
---@return fi.safetensors.Entry
local function check_entry(name, fields)
  local what = ("tensor '%s'"):format(name)
  if type(name) ~= "string" or getmetatable(fields) ~= OBJECT or getmetatable(fields.shape) ~= ARRAY then
    file.fail("%s must be an object with a dtype, a shape and data_offsets", what)
  end
  local dtype, offsets = DTYPES[fields.dtype], fields.data_offsets
  if not dtype then file.fail("%s has the dtype %s, which fi lacks", what, fields.dtype) end
  local bytes = file.byte_count(fields.shape, dtype, what)
  local first, last = table.unpack(getmetatable(offsets) == ARRAY and #offsets == 2 and offsets or {})
  if math.type(first) ~= "integer" or math.type(last) ~= "integer" or first < 0 or last < first then
    file.fail("the data_offsets of %s must be two rising integers of 0 or more", what)
  elseif last - first ~= bytes then
    file.fail("%s takes %d bytes by its shape and dtype, but %d by its data_offsets", what, bytes, last - first)
  end
  return { name = name, dtype = dtype, shape = fields.shape, first = first, last = last }
end

---The entries in the order of their bytes. They must cover the data exactly, so a header can never ask
---for more memory than the file's size.
---@param header table<string, any>
---@param size integer of the data
---@return fi.safetensors.Entry[]
local function check_entries(header, size)
  local entries = {}
  for name, fields in pairs(header) do
    if name ~= METADATA then entries[#entries + 1] = check_entry(name, fields) end
  end
  table.sort(entries, function(a, b) return a.first < b.first or a.first == b.first and a.last < b.last end)
  local covered = 0
  for _, entry in ipairs(entries) do
    if entry.last > size then
      file.fail(
        "the file is cut short: tensor '%s' ends at byte %d of the data, which has %d",
        entry.name,
        entry.last,
        size
      )
    elseif entry.first ~= covered then
      local fault = entry.first < covered and "overlap another's" or "leave a gap"
      file.fail("the data_offsets of tensor '%s' %s: they start at %d, not %d", entry.name, fault, entry.first, covered)
    end
    covered = entry.last
  end
  if covered < size then file.fail("the header accounts for %d bytes of data, but the file has %d", covered, size) end
  return entries
end

---@param path string
---@param device fi.Device
---@return table<string, fi.Tensor> tensors
---@return table<string, string>? metadata
function safetensors.load(path, device)
  local input <close> = file.open(path)
  local header = read_header(input)
  local metadata = check_metadata(header[METADATA])
  local tensors = {}
  for _, entry in ipairs(check_entries(header, file.remaining(input))) do
    tensors[entry.name] = file.read_tensor(input, entry.shape, entry.dtype, device)
  end
  if metadata then return tensors, metadata end
  return tensors
end

---@param text string
---@return string
local function quote(text)
  if not utf8.len(text) then file.fail("names and metadata must be UTF-8, but %q is not", text) end
  return json.quotestring(text)
end

---@param metadata table<string, string>
---@return string
local function encode_metadata(metadata)
  local members = {}
  for key, value in next, metadata do
    members[#members + 1] = quote(key) .. ":" .. quote(value)
  end
  table.sort(members)
  return ("%s:{%s}"):format(quote(METADATA), table.concat(members, ","))
end

---Wider dtypes go first, so that each tensor's bytes are aligned; then names, so that saves repeat exactly.
---@param tensors table<string, fi.Tensor>
---@return string[]
local function names_in_order(tensors)
  local names, widths = {}, {}
  for name, tensor in next, tensors do
    names[#names + 1], widths[name] = name, native.dtype_size(tensor.dtype)
  end
  table.sort(names, function(a, b) return widths[a] > widths[b] or widths[a] == widths[b] and a < b end)
  return names
end

---@param path string
---@param tensors table<string, fi.Tensor>
---@param metadata? table<string, string>
function safetensors.save(path, tensors, metadata)
  if rawget(tensors, METADATA) then file.fail("the format keeps the name %s for itself", METADATA) end
  local members, ordered, first = { metadata and encode_metadata(metadata) }, {}, 0
  for i, name in ipairs(names_in_order(tensors)) do
    local tensor = tensors[name]
    local last = first + file.byte_count(tensor.shape, tensor.dtype, name)
    local entry = '%s:{"dtype":"%s","shape":[%s],"data_offsets":[%d,%d]}'
    members[#members + 1] = entry:format(quote(name), CODES[tensor.dtype], table.concat(tensor.shape, ","), first, last)
    ordered[i], first = tensor, last
  end
  local header = "{" .. table.concat(members, ",") .. "}"
  file.save(path, string.pack("<s8", header .. (" "):rep(-#header % 8)), ordered)
end

return safetensors
