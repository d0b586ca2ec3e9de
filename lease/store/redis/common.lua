-- Lua would write a large number with an exponent.
local function digits(n)
  return string.format('%.0f', n)
end

local function microseconds()
  local now = redis.call('TIME')
  return now[1] * 1e6 + now[2]
end

-- An event's ID is its time, or just after the event before it. The hash `meta` keeps the last.
local function audit(stream, meta, time, event)
  if event ~= '' then
    local id = digits(math.max(tonumber(time), (redis.call('HGET', meta, 'audited') or 0) + 1))
    redis.call('HSET', meta, 'audited', id)
    redis.call('XADD', stream, id .. '-0', 'event', event)
  end
end

