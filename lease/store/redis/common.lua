-- Lua would write a large number with an exponent.
local function digits(n)
  return string.format('%.0f', n)
end

local function microseconds()
  local now = redis.call('TIME')
  return now[1] * 1e6 + now[2]
end

-- Whether the server is at its maxmemory. It tries a write that changes nothing, so it must come before any other.
local function full(missingKey)
  local answer = redis.pcall('SET', missingKey, '', 'XX')
  return type(answer) == 'table' and answer.err ~= nil and answer.err:find('OOM') ~= nil
end

-- A full server refuses only a script's first write, and never a deletion. KEYS[1] is a hash in every script.
local function evenIfFull()
  redis.call('HDEL', KEYS[1], '')
end

-- An event's ID is its time, or just after the event before it. The hash `meta` keeps the last.
local function audit(stream, meta, time, event)
  if event ~= '' then
    local id = digits(math.max(tonumber(time), (redis.call('HGET', meta, 'audited') or 0) + 1))
    redis.call('HSET', meta, 'audited', id)
    redis.call('XADD', stream, id .. '-0', 'event', event)
  end
end

-- Takes an ended lease out of its tenant's sums and indexes. Of those, `plain` has the leases with no stored
-- output, `kept` the others, and `unweighed` those with outputs that a release without these sums has ended.
local function unweigh(lease, id, meta, plain, kept, unweighed)
  for _, sum in ipairs({'bytes', 'kept_bytes', 'output_bytes'}) do
    local part = redis.call('HGET', lease, sum)
    if part and part ~= '0' then
      redis.call('HINCRBY', meta, sum, '-' .. part)
      redis.call('HSET', lease, sum, 0)
    end
  end
  for _, index in ipairs({plain, kept, unweighed}) do
    redis.call('ZREM', index, id)
  end
end

-- Puts it in. outputBytes is empty if it has no stored output.
local function weigh(lease, id, meta, plain, kept, retain, bytes, outputBytes)
  local parts = outputBytes == '' and {bytes = bytes} or {bytes = '0', kept_bytes = bytes, output_bytes = outputBytes}
  for sum, part in pairs(parts) do
    redis.call('HINCRBY', meta, sum, part)
    redis.call('HSET', lease, sum, part)
  end
  redis.call('ZADD', outputBytes == '' and plain or kept, retain, id)
end

