-- Every write of a lease. Each may be repeated, or arrive late: a stamp is the
-- writer's epoch and then its count of writes, and a lease's stamp only rises.
local lease, meta, all, unfinished, held, keys, events, usage, days, plain, kept, unweighed = unpack(KEYS)
local op, id, node, epoch, stamp, state, holds, key, maxLeases, rate,
  time, event, retain, bytes, outputBytes, day, account, micros = unpack(ARGV, 1, 18)
local was, last, provisional, billed = unpack(redis.call('HMGET', lease, 'state', 'stamp', 'provisional', 'billed'))

-- Only a new lease needs room. All else is bounded, and is how room comes back.
local noRoom = (op == 'create' or op == 'check') and not was and full(lease)
if op ~= 'check' then
  evenIfFull()
end

local function fenced()
  return tonumber(epoch) <= tonumber(redis.call('HGET', meta, 'fence:' .. node) or 0)
end

-- The tombstone stops a copy of the create that is still on its way.
local function bury(seconds)
  redis.call('HSET', lease, 'state', 'void')
  redis.call('EXPIRE', lease, seconds)
end

local function refusal()
  if fenced() then
    return 'fenced'
  elseif key ~= '' and redis.call('HEXISTS', keys, key) == 1 then
    return 'duplicate'
  elseif noRoom then
    return 'full'
  elseif maxLeases ~= '0' and redis.call('SCARD', held) >= tonumber(maxLeases) then
    return 'quota'
  elseif rate ~= '0' then
    -- A token bucket that holds a second's worth, kept as the time at which it will be full.
    local now, each = microseconds(), math.min(1e6 / rate, 1e15)
    local rateWas, fullWas = unpack(redis.call('HMGET', meta, 'rate', 'full'))
    local filled = rateWas == rate and math.max(now, tonumber(fullWas)) or now
    local wait = filled - now - (math.ceil(rate) - 1) * each
    if wait > 0 then
      return 'rate ' .. digits(wait)
    elseif op == 'create' then
      redis.call('HSET', meta, 'rate', rate, 'full', digits(filled + each))
    end
  end
end

if op == 'check' then
  return refusal() or 'ok'
elseif op == 'audit' then
  audit(events, meta, time, event)
  return 'ok'
elseif op == 'void' then
  if was == 'active' then
    redis.call('ZREM', all, id)
    redis.call('ZREM', unfinished, id)
    redis.call('SREM', held, id)
    if redis.call('HGET', keys, key) == id then
      redis.call('HDEL', keys, key)
    end
    redis.call('DEL', lease)
    audit(events, meta, time, event)
  end
  if was ~= 'ended' then
    bury(3600)
  end
  return 'ok'
elseif op == 'create' then
  if was then
    return last == stamp and 'ok' or 'duplicate'
  end
  local why = refusal()
  if why then
    bury(60)
    return why
  end
elseif op == 'lose' then
  -- A node that is back has written its leases again, in a later epoch.
  if was ~= 'active' and was ~= 'ending' or last > stamp then
    return 'ended'
  end
  stamp = last
elseif op == 'again' and not was and tonumber(retain) <= math.max(microseconds(), tonumber(redis.call('HGET', meta, 'pruned') or 0)) then
  -- It may have been pruned, not lost, and must not be billed twice.
  return 'ended'
elseif last and last >= stamp then
  return 'ok'
elseif was == 'void' or was == 'ended' and not provisional then
  return 'ended'
elseif provisional and state == 'active' then
  return 'ended'
elseif provisional then
  -- The lease's own node is back, and knows better how it ended.
  redis.call('HDEL', lease, 'provisional', 'receipt', 'retain')
  unweigh(lease, id, meta, plain, kept, unweighed)
  redis.call('ZADD', unfinished, 0, id)
elseif state == 'active' and fenced() then
  return 'fenced'
end

-- An update finds no record only where Redis has lost it, and then puts it back.
if not was then
  redis.call('ZADD', all, 0, id)
  redis.call('ZADD', unfinished, 0, id)
  if key ~= '' then
    redis.call('HSETNX', keys, key, id)
  end
end
redis.call('HSET', lease, 'state', state, 'stamp', stamp, unpack(ARGV, 19))
redis.call(holds == '1' and 'SADD' or 'SREM', held, id)
if state == 'ended' then
  redis.call('ZREM', unfinished, id)
  if billed then
    unweigh(lease, id, meta, plain, kept, unweighed)
  end
  weigh(lease, id, meta, plain, kept, retain, bytes, outputBytes)
  redis.call('HSET', lease, 'billed', micros)
  redis.call('SADD', days, day)
  redis.call('HINCRBY', usage, 'n' .. account, billed and 0 or 1)
  redis.call('HINCRBY', usage, 't' .. account, digits(micros - (billed or 0)))
  if op == 'lose' then
    redis.call('HSET', lease, 'provisional', 1)
  end
end
audit(events, meta, time, event)
return 'ok'
